"""The shop's background work. Nothing here knows of wakeq."""

from django.tasks import task

from examples.django_site.shop.models import Order


@task
def ship(order_id: int) -> str:
    order = Order.objects.get(pk=order_id)
    order.shipped = True
    order.save()
    return f"shipped {order.product}"
