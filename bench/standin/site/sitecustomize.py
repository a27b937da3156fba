"""Python imports this as it starts, in every process that has the environment of `bench.standin.process`."""

from bench.standin.process import install

install()
