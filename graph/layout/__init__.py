"""Where tables lie in memory: grouped into shared arrays, and spread over devices."""
