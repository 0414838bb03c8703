"""Black-box inference: where it starts, the stages that it goes through, and what it concludes."""
