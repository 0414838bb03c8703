"""What a fit returns, and the files that are made of it."""
