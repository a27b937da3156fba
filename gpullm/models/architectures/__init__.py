"""The architectures: a file for each value of `general.architecture`, named after it, whose `MODEL` is its class."""
