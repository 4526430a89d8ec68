"""Migrates, and then runs the site and its worker in one process until Ctrl-C."""

import argparse
import os
import threading

from django.core.management import call_command
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=8000)
port = parser.parse_args().port

os.environ["DJANGO_SETTINGS_MODULE"] = "examples.django_site.settings"
site = get_wsgi_application()
call_command("migrate", verbosity=0)

server = ThreadedWSGIServer(("127.0.0.1", port), WSGIRequestHandler)
server.set_app(site)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(f"Try: curl -d product=tea http://127.0.0.1:{server.server_port}/orders", flush=True)
call_command("wakeq_worker")
