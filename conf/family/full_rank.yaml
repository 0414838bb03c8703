name: full_rank
