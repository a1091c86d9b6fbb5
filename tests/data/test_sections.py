import pytest

from medreport.data.sections import parse_sections

ADDENDUM = f"{'FINAL ADDENDUM':>45}\n IMPRESSION: Late.\n {'_' * 78}\n{'FINAL REPORT':>45}\n"


@pytest.mark.parametrize(
    ("report", "findings", "impression"),
    [
        (" FINDINGS:\n \n One line\n wraps ___.\n \n IMPRESSION:  Two.\n", "One line wraps ___.", "Two."),
        (" FINDINGS:  One.\r\n CONCLUSION:  Two.\r\n NOTIFICATION: Phoned.", "One.", "Two."),
        (" FINDINGS AND IMPRESSION:  Two.", "", "Two."),
        (" FINDINGS/IMPRESSION:  Two.", "", "Two."),
        (" HISTORY: Cough.\n PA AND LATERAL:  One.\n IMPRESSION: Two.", "One.", "Two."),
        (" PORTABLE AP CHEST RADIOGRAPH:  One.", "One.", ""),
        (" FINDINGS: One.\n CHEST, TWO VIEWS: Taken upright.", "One.", ""),
        (" FINDINGS:\n PA AND LATERAL: One.", "One.", ""),
        (
            " FINDINGS:\n LUNGS: Clear.\n HEART: Small.\n IMPRESSION: Two.",
            "LUNGS: Clear. HEART: Small.",
            "Two.",
        ),
        (" FINDINGS: One.\n CHEST WALL: Two.\n BONES: Three.", "One. CHEST WALL: Two. BONES: Three.", ""),
        (" FINDINGS: One.\n OTHER FINDINGS: None.", "One. OTHER FINDINGS: None.", ""),
        (" FINDINGS:\n FRONTAL VIEW: One.\n LATERAL VIEW: Two.", "One. LATERAL VIEW: Two.", ""),
        (" FINDINGS: One.\n COMPARISON: None.\n RECOMMENDATION(S): Rest.", "One.", ""),
        (" EXAMINATION:  CHEST (PA AND LAT)\n REASON FOR CHEST EXAM: Pain.", "", ""),
        (" FINDNGS: One.\n IMPRESION: Two.", "One.", "Two."),
        (" FINIDNGS: One.\n IMPRSSION: Two.", "One.", "Two."),
        (" IMPRESSION: Draft.\n IMPRESSION: Two.", "", "Two."),
        (" FINDINGS: One.  IMPRESSION: Two.", "One.", "Two."),
        (
            " FINDINGS: Taken at\n AM 10:30 with these findings: one.",
            "Taken at AM 10:30 with these findings: one.",
            "",
        ),
        ("Findings\nOne.\n\nImpression\nTwo.", "One.", "Two."),
        (f"{ADDENDUM} FINDINGS: One.", "One.", ""),
        (" The chest is as before.", "", ""),
    ],
)
def test_headers(report, findings, impression):
    assert parse_sections(report) == (findings, impression)
