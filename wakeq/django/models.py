"""The outbox's table, with the same columns as under SQLAlchemy."""

from django.db import models

from wakeq.outbox.rows import ID_LENGTH


class OutboxRow(models.Model):
    id = models.CharField(primary_key=True, max_length=ID_LENGTH)
    size = models.IntegerField()
    destination = models.TextField()
    pack = models.BinaryField()

    class Meta:
        db_table = "wakeq_outbox"
        default_permissions = ()
