"""`Model`, `compile` and `load`. They import the compiler only when something must be compiled."""
