"""From a source to native code and packed weights. Importing the package does not import TVM."""
