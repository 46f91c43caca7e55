"""The suite `fast`: one scheduler, and the searches that it gives to each kind of threat."""
