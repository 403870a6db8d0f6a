"""All that Offramp replaces or wraps in other libraries, with a file or a folder for each.

Importing one of these patches nothing. The parts that need PyTorch's or the standard library's
patches ask for them, and `libraries` says which of the others goes with which module.
"""
