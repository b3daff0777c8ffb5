"""Measures ck_py, its peers and the memory floor: python -m benchmarks --help"""
