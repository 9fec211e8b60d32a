"""The workspace's entries: their memory, their recording with the keeper, and making room for them."""
