"""Takes the README's picture from `permafrost demo --serve`, and others to look over.

Run it from the checkout: .venv/bin/python -m benchmarks.screenshot FOLDER
The README's is organisation-light-1200.png.
"""

import sys
from pathlib import Path

from tests.support.browser import browser, demo, drawn, sign_in


def main(folder):
    with demo(folder) as opening, browser() as page:

        def take(name):
            for scheme, width in (("dark", 1200), ("light", 390), ("light", 1200)):
                page.emulate_media(color_scheme=scheme)
                page.set_viewport_size({"width": width, "height": 700})
                page.evaluate("import('./page/app.js').then((app) => app.load())")
                page.screenshot(path=folder / f"{name}-{scheme}-{width}.png", full_page=True)

        def follow(link):
            page.click(link)
            drawn(page)
            page.mouse.move(0, 0)

        sign_in(page, opening["url"], opening["admin_token"])
        drawn(page)
        take("organisation")
        for name, link in {"cause": "#causes a", "notices": "#to-notices"}.items():
            follow(link)
            take(name)
        page.click("#sign-out")
        take("sign-in")
        sign_in(page, opening["url"], opening["keys"]["dev5"])
        drawn(page)
        take("developer")
        follow("#tile-avoidable-misses a")
        follow("td.name a")
        follow("td.name a")
        follow("text=The whole session")
        take("session")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
