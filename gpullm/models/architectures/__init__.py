"""One file for each value of `general.architecture`, named after it. The file's `MODEL` is its class."""
