"""The management API: topics, subscriptions and rules as ATOM over HTTPS."""

import datetime
import math
import re
from email.utils import formatdate
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from aiohttp import web
from isodate import parse_duration

from tests.support.standin.amqp import BUSY
from tests.support.standin.keys import BadToken
from tests.support.standin.namespace import Rule, Subscription

ATOM = "http://www.w3.org/2005/Atom"
SCHEMAS = (
    'xmlns="http://schemas.microsoft.com/netservices/2010/10/servicebus/connect" '
    'xmlns:i="http://www.w3.org/2001/XMLSchema-instance"'
)
BASIC = "SubCode=40000. Cannot operate on type Topic because the namespace is using 'Basic' tier."
QUOTA = "SubCode=40300. The maximum number of resources of type Subscription has been reached."
SQL_TEXT = r"'((?:[^']|'')*)'"
SQL_FILTER = re.compile(rf"sys\.Label IN \({SQL_TEXT}(, ?{SQL_TEXT})*\)")


class Refusal(Exception):
    """Holds a status and its detail."""


class Management:
    def __init__(self, broker):
        self.broker, self.namespace = broker, broker.namespace

    async def handle(self, request):
        self.namespace.counts["management_calls"] += 1
        body = await request.read()
        try:
            self._admit(request)
            status = 201 if request.method == "PUT" else 200
            text = self._route(request, ElementTree.fromstring(body) if body else None)
        except Refusal as refusal:
            status, detail = refusal.args
            text = f"<Error><Code>{status}</Code><Detail>{detail}</Detail></Error>"
        headers = {"Date": formatdate(self.namespace.now(), usegmt=True)}
        return web.Response(
            status=status, text=text, content_type="application/xml", headers=headers
        )

    def _admit(self, request):
        try:
            grant = self.namespace.grant(request.headers.get("Authorization", ""), request.path)
        except BadToken as refusal:
            raise Refusal(401, str(refusal)) from None
        if self.namespace.deny_management or "Manage" not in grant.rights:
            raise Refusal(401, "Manage claim is required for this operation.")
        if self.namespace.is_busy_for("management"):
            raise Refusal(429, BUSY)
        if self.namespace.basic_tier:
            raise Refusal(400, BASIC)

    def _route(self, request, body):
        topics = self.namespace.topics
        path = request.path.strip("/").split("/")
        topic = path[0].lower()
        if len(path) == 1:
            return self._act(request, topics, topic, dict, lambda _: ("Topic", ""))
        subscriptions = _find(topics, topic)
        self.namespace.expire(self.broker.attached())
        if len(path) == 2:
            return _feed(request, subscriptions, _describe_subscription)
        name = path[2].lower()
        if len(path) == 3:
            is_new = request.method == "PUT" and name not in subscriptions
            if is_new and len(subscriptions) >= self.namespace.max_subscriptions:
                raise Refusal(403, QUOTA)
            return self._act(
                request, subscriptions, name, lambda: self._subscribe(body), _describe_subscription
            )
        rules = _find(subscriptions, name).rules
        if len(path) == 4:
            return _feed(request, rules, _describe_rule)
        return self._act(request, rules, path[4], lambda: _read_rule(body), _describe_rule)

    def _act(self, request, entities, name, make, describe):
        if request.method == "PUT":
            if name in entities:
                raise Refusal(409, "SubCode=40900. The messaging entity already exists.")
            if len(name) > 50 and entities is not self.namespace.topics:
                raise Refusal(400, "SubCode=40000. The name is longer than 50 characters.")
            entities[name] = make()
        entry = _entry(name, *describe(_find(entities, name)))
        if request.method == "DELETE":
            del entities[name]
            self.broker.detach_deleted()
        return entry

    def _subscribe(self, body):
        description, durations = "", []
        for tag in ("DefaultMessageTimeToLive", "AutoDeleteOnIdle"):
            text = body.findtext(f".//{{*}}{tag}")
            description += f"<{tag}>{text}</{tag}>" if text else ""
            durations.append(parse_duration(text).total_seconds() if text else math.inf)
        if durations[1] < 300:
            raise Refusal(400, "SubCode=40000. AutoDeleteOnIdle must be at least 5 minutes.")
        return Subscription(description, *durations, created=self.namespace.now())


def _find(entities, name):
    if name not in entities:
        raise Refusal(404, "SubCode=40400. The messaging entity could not be found.")
    return entities[name]


def _describe_subscription(subscription):
    accessed = _time(subscription.accessed) if subscription.accessed else "0001-01-01T00:00:00"
    return "Subscription", (
        f"{subscription.description}<MessageCount>{len(subscription.messages)}</MessageCount>"
        f"<CreatedAt>{_time(subscription.created)}</CreatedAt><AccessedAt>{accessed}</AccessedAt>"
    )


def _time(seconds):
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat()


def _read_rule(body):
    sql = body.findtext(".//{*}SqlExpression")
    if sql is None:
        return Rule((body.findtext(".//{*}Label"),))
    if sql == "1=1":
        return Rule()
    if len(sql) > 1024:
        raise Refusal(400, "SubCode=40000. The filter is longer than 1024 characters.")
    if not SQL_FILTER.fullmatch(sql):
        raise Refusal(400, "SubCode=40000. There was an error parsing the SQL expression.")
    return Rule(tuple(text.replace("''", "'") for text in re.findall(SQL_TEXT, sql)), sql)


def _describe_rule(rule):
    if rule.subjects is None:
        kind, fields = "True", "<SqlExpression>1=1</SqlExpression>"
    elif rule.sql:
        kind, fields = "Sql", f"<SqlExpression>{escape(rule.sql)}</SqlExpression>"
    else:
        kind, fields = "Correlation", f"<Label>{escape(rule.subjects[0])}</Label>"
    action = '<Action i:type="EmptyRuleAction"/>'
    return "Rule", f'<Filter i:type="{kind}Filter">{fields}</Filter>{action}'


def _entry(name, kind, fields):
    return (
        f'<entry xmlns="{ATOM}"><title type="text">{escape(name)}</title>'
        f'<content type="application/xml"><{kind}Description {SCHEMAS}>{fields}'
        f"</{kind}Description></content></entry>"
    )


def _feed(request, entities, describe):
    skip, top = int(request.query["$skip"]), int(request.query["$top"])
    page = sorted(entities)[skip : skip + top]
    links = f'<link rel="self" href="{escape(str(request.url))}"/>'
    if len(page) == top:
        following = request.url.update_query({"$skip": skip + top})
        links += f'<link rel="next" href="{escape(str(following))}"/>'
    entries = "".join(_entry(name, *describe(entities[name])) for name in page)
    return f'<feed xmlns="{ATOM}"><title type="text">Entities</title>{links}{entries}</feed>'
