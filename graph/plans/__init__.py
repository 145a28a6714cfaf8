"""Plans: plain data that says where tables lie, where ops run, and what memory a step needs."""
