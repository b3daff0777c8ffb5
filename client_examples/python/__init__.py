"""Python examples. From the repository root: python -m client_examples.python.NAME"""
