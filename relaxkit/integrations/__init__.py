"""Other libraries' interfaces over relaxkit."""
