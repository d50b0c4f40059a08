"""All that only the files of earlier releases need. It is imported when one is met."""
