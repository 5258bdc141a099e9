"""The intermediate representation: graphs, types, op definitions, and text in and out."""

from autodiff.ir import ops

ops.load()
