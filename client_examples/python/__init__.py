"""Python examples. Each is a script: python client_examples/python/NAME.py"""
