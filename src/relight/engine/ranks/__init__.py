"""A replica with several ranks. One leads: it schedules and samples. The others run the steps that it sends."""
