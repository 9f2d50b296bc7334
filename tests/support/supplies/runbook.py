SUPPLIES = {"JOURNAL": lambda start: "payments.db"}
