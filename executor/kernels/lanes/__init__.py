"""A compiler for work within examples, such as attention among fields or their pairwise products.

XLA runs such small tensors one op at a time, through memory. Here a vector's lanes hold different examples,
so every number of one example is a whole vector, called a slot. Transposes, slices, gathers and broadcasts
then only rename slots, sums need no shuffles, and all that lies between stays in the cache.
"""
