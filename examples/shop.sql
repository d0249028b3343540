-- The database of the guides.
CREATE TABLE Customers (
  Id    INT64 NOT NULL,
  Name  STRING(MAX),
  Email STRING(MAX),
) PRIMARY KEY (Id);

CREATE TABLE Orders (
  Id         INT64 NOT NULL,
  CustomerId INT64,
  State      STRING(MAX),
  Total      NUMERIC,
) PRIMARY KEY (Id);

CREATE CHANGE STREAM Everything FOR ALL;
