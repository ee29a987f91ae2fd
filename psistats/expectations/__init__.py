"""A kernel's expectations, as expressions that `graph` can differentiate and a program can run.

`terms` puts a kernel in a form that the rules of `pairs` integrate exactly, down to `primitive`.
What has no such form goes to `quadrature`.
"""
