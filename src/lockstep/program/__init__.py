"""Programs: what runs when a call matches its guards."""
