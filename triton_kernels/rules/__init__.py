"""Each rule's arithmetic: `derive` runs once a tensor, and `apply` on its elements."""
