"""What passes are written with: the graph, rules, views and epilogues."""
