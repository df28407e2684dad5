"""The predictors that are connected, and the exchange of reports and events with them."""
