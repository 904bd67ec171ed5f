"""Present results as terminal output, plots and HTML reports."""
