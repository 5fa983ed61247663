"""What all trainers share: settings, the request, the epoch loop, reports and resume checks."""
