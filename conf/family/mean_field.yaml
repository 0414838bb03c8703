name: mean_field
