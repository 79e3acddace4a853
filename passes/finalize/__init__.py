"""From the operators that no kernel took to what the VM runs."""
