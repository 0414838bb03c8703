name: low_rank
rank: null
