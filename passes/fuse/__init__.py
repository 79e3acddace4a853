"""One fusion a file. Fusing decides what is legal, on any target."""
