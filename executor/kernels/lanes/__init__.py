"""A compiler for work within examples, such as attention among fields or their pairwise products.

XLA runs such small tensors one op at a time, through memory. Here a SIMD vector's lanes hold different
examples, so each number of an example is a whole vector, called a slot. Transposes, slices, gathers and
broadcasts then only rename slots, sums need no shuffles, and all intermediate values stay in the cache.
"""
