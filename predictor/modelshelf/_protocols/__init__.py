"""What the gateway and the model servers share of the inference protocols."""
