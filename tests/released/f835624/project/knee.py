"""A user's own labeller, as in docs/labellers.md."""


class Knee:
    classes = ("Intact", "Tear")
    normal_class = "Intact"

    def __call__(self, reports):
        return [
            [0, 1] if "torn" in text else [1, 0] if "intact" in text else [None, None] for text in reports
        ]

    def recognises(self, report):
        return "ligament" in report
