"""Derivatives, as transforms from one graph of primitives to another.

As in JAX, each primitive has one rule, its JVP. `jvp` applies those rules. `grad` applies them to
placeholders and then runs the resulting linear graph backwards. `vmap` and the Jacobians add a
batch axis to a graph. Every result consists of the same primitives, so no order needs code of its
own.
"""
