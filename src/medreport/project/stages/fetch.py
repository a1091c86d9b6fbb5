"""Draws the demo set or downloads IU X-Ray, where `params.yaml` gives no path."""

from medreport.project.layout import Layout


def run(layout: Layout) -> None:
    plan = layout.plan("fetch")
    layout.fetched.mkdir(parents=True, exist_ok=True)
    if plan["fetch"] == "demo":
        from medreport.data.demo.write import write_demo

        write_demo(layout.fetched, plan["studies"])
    elif plan["fetch"] == "iu_xray":
        from medreport.data.download import download_iu_xray

        download_iu_xray(layout.fetched)
