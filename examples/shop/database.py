"""The shop's tables, and the outbox that publishes in their transactions."""

import os

from sqlalchemy import CheckConstraint, ForeignKey, create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from wakeq.sqlalchemy import Outbox


class Base(DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "products"
    name: Mapped[str] = mapped_column(primary_key=True)
    cents: Mapped[int]
    stock: Mapped[int] = mapped_column(CheckConstraint("stock >= 0"))


class Sale(Base):
    __tablename__ = "sales"
    number: Mapped[int] = mapped_column(primary_key=True)
    product: Mapped[str] = mapped_column(ForeignKey(Product.name))
    quantity: Mapped[int]


class Invoice(Base):
    __tablename__ = "invoices"
    number: Mapped[int] = mapped_column(ForeignKey(Sale.number), primary_key=True)
    cents: Mapped[int]


engine = create_engine(os.environ.get("SHOP_DATABASE", "sqlite:///.wakeq/shop.db"))
outbox = Outbox(engine, metadata=Base.metadata)


def create_tables() -> None:
    """A real shop would use Alembic, which sees the outbox's table in `Base.metadata` too."""
    Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        for name, cents in ("tea", 450), ("coffee", 900):
            if not session.get(Product, name):
                session.add(Product(name=name, cents=cents, stock=100))
