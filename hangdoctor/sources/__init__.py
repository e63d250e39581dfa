"""Files become `Evidence` here. Sources state facts and conclude nothing."""
