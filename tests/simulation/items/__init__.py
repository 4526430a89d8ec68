"""The scenarios, programs and checks that the families about plain items share."""
