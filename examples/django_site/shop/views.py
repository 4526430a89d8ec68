"""Takes orders, and says how their shipping is going."""

from django.db import transaction
from django.http import Http404, HttpRequest, JsonResponse
from django.tasks import TaskResultStatus
from django.tasks.exceptions import TaskResultDoesNotExist
from django.urls import path
from django.views.decorators.http import require_POST

from examples.django_site.shop.models import Order
from examples.django_site.shop.tasks import ship


@require_POST
def place_order(request: HttpRequest) -> JsonResponse:
    with transaction.atomic():  # The order and its task are both saved, or neither is.
        order = Order.objects.create(product=request.POST.get("product", "tea"))
        result = ship.enqueue(order.pk)
    return JsonResponse({"follow": request.build_absolute_uri(f"/shipping/{result.id}")})


def shipping(request: HttpRequest, result_id: str) -> JsonResponse:
    try:
        result = ship.get_result(result_id)
    except TaskResultDoesNotExist:
        raise Http404 from None
    value = result.return_value if result.status == TaskResultStatus.SUCCESSFUL else None
    return JsonResponse({"status": result.status, "value": value})


urlpatterns = [path("orders", place_order), path("shipping/<result_id>", shipping)]
