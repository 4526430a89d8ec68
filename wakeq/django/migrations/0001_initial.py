"""Creates the outbox's table."""

from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = (
        migrations.CreateModel(
            name="OutboxRow",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("size", models.IntegerField()),
                ("destination", models.TextField()),
                ("pack", models.BinaryField()),
            ],
            options={"db_table": "wakeq_outbox", "default_permissions": ()},
        ),
    )
