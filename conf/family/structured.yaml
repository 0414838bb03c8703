name: structured
