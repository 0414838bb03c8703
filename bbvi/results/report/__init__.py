"""``report.html``: one offline page with the verdicts and the pictures."""
