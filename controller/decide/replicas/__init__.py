"""The replica count, in five stages: demand, forecast, capacity, stabilise and limit."""
