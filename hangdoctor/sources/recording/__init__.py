"""Our own run folders become `Evidence` here."""
