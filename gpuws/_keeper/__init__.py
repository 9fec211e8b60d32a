"""The process that holds descriptors while no kernel does. Standard library only."""
