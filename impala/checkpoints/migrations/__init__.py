"""Converts what earlier releases stored. No code outside this package knows that an older format existed.

Format 1 had two writers. The first release recorded less than the second did, under the same format number.
"""
