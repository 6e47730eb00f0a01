"""All that joins the module to the data module and to the run's folder. The two do not call each other."""
