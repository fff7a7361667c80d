"""What a fit means: elasticities, share ratios and scenarios, all taken from the fitted map."""
